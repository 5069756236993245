-- +goose Up

-- See the fields of the same names in schemas.Seal.
ALTER TABLE streams ADD COLUMN intact BOOLEAN NOT NULL DEFAULT FALSE;
ALTER TABLE streams ADD COLUMN rewound_from_us BIGINT NOT NULL DEFAULT 0;

-- Refusals that a flood left with no record. They are added in the transaction that
-- verifies their seal, and so only once. id is a digest of the columns from tenant to status.
CREATE TABLE counted_refusals (
    quarter_us  BIGINT NOT NULL,
    stream      TEXT NOT NULL,
    id          TEXT NOT NULL,
    tenant      TEXT NOT NULL,
    application TEXT NOT NULL,
    credential  TEXT NOT NULL,
    plan        TEXT NOT NULL,
    tier        TEXT NOT NULL,
    service     TEXT NOT NULL,
    api         TEXT NOT NULL,
    verdict     TEXT NOT NULL,
    scope       TEXT NOT NULL,
    policy      TEXT NOT NULL,
    status      BIGINT NOT NULL,
    requests    BIGINT NOT NULL,
    first_us    BIGINT NOT NULL,
    last_us     BIGINT NOT NULL,
    PRIMARY KEY (quarter_us, stream, id)
);
