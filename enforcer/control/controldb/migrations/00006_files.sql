-- +goose Up

-- What a config file last said of each object, and of each setting. It is the
-- base against which the next file and the store's own changes are merged.
CREATE TABLE rules_filed (
    kind      TEXT NOT NULL,
    id        TEXT NOT NULL,
    body      TEXT NOT NULL,
    file      TEXT NOT NULL,   -- the file's name, or '' if it had none
    successor TEXT NOT NULL,   -- a file that has since taken over other objects of that file, or its own name
    made      BIGINT NOT NULL, -- the version with which a file created the object, or 0 if the API did
    followed  TEXT NOT NULL,   -- a digest of what a --config file last said of it, or ''
    served    BOOLEAN NOT NULL, -- it was in the file of serve --config
    PRIMARY KEY (kind, id)
);
CREATE INDEX rules_filed_by_file ON rules_filed (file);
CREATE INDEX rules_filed_by_successor ON rules_filed (successor);

-- Whether rules_filed has been filled from the store's history. The program does
-- that, and then drops rules_followed and rules_filed_in_shadow.
ALTER TABLE rules_head ADD COLUMN filed BOOLEAN NOT NULL DEFAULT FALSE;

-- The node answers another proxy, and so never sees the responses.
ALTER TABLE nodes ADD COLUMN forward_auth BOOLEAN NOT NULL DEFAULT FALSE;
