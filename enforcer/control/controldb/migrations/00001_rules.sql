-- +goose Up

-- One row. Every writer updates it first and so holds its lock until commit,
-- which makes both numbers gapless and visible in order.
CREATE TABLE rules_head (
    id        INTEGER PRIMARY KEY CHECK (id = 1),
    snapshot  BIGINT NOT NULL,
    audit_seq BIGINT NOT NULL
);
INSERT INTO rules_head (id, snapshot, audit_seq) VALUES (1, 0, 0);

-- The latest version of each object. A deleted one stays, with a NULL body, so
-- that deltas can carry the deletion and its versions never start again.
CREATE TABLE rules_objects (
    kind     TEXT NOT NULL,
    id       TEXT NOT NULL,
    version  BIGINT NOT NULL,
    snapshot BIGINT NOT NULL,
    time_us  BIGINT NOT NULL,
    body     TEXT,
    PRIMARY KEY (kind, id)
);
CREATE INDEX rules_objects_by_snapshot ON rules_objects (snapshot);

-- Every version, the latest included.
CREATE TABLE rules_versions (
    kind     TEXT NOT NULL,
    id       TEXT NOT NULL,
    version  BIGINT NOT NULL,
    snapshot BIGINT NOT NULL,
    time_us  BIGINT NOT NULL,
    body     TEXT,
    PRIMARY KEY (kind, id, version)
);

-- The rules whose mode was SHADOW in the file last applied. Applying that file
-- again must not undo a promotion, while editing a rule's mode to SHADOW must.
CREATE TABLE rules_filed_in_shadow (id TEXT PRIMARY KEY);

-- The objects of the file last followed, each with a digest of its body.
CREATE TABLE rules_followed (
    kind   TEXT NOT NULL,
    id     TEXT NOT NULL,
    digest TEXT NOT NULL,
    PRIMARY KEY (kind, id)
);

CREATE TABLE audit (
    seq         BIGINT PRIMARY KEY,
    time_us     BIGINT NOT NULL,
    actor       TEXT NOT NULL,
    action      TEXT NOT NULL,
    kind        TEXT NOT NULL,
    id          TEXT NOT NULL,
    body_before TEXT,
    body_after  TEXT,
    reason      TEXT NOT NULL,
    snapshot    BIGINT NOT NULL
);
CREATE INDEX audit_by_object ON audit (kind, id, seq);
CREATE INDEX audit_by_actor ON audit (actor, seq);
