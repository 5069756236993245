-- +goose Up

-- A stream's position is the last seal that the warehouse was seen to hold.
CREATE TABLE streams (
    id            TEXT PRIMARY KEY,
    kind          TEXT NOT NULL,
    node          TEXT NOT NULL,
    region        TEXT NOT NULL,
    from_us       BIGINT NOT NULL,
    to_us         BIGINT NOT NULL,
    verified_seal BIGINT NOT NULL DEFAULT 0,
    verified_seq  BIGINT NOT NULL DEFAULT 0,
    watermark_us  BIGINT NOT NULL,
    ended         BOOLEAN NOT NULL DEFAULT FALSE,
    unclean       BOOLEAN NOT NULL DEFAULT FALSE,
    torn          BOOLEAN NOT NULL DEFAULT FALSE,
    unrecorded    BIGINT NOT NULL DEFAULT 0,
    refused       BIGINT NOT NULL DEFAULT 0,
    unknown       BIGINT NOT NULL DEFAULT 0,
    forked_seal   BIGINT NOT NULL DEFAULT 0
);

-- Seals wait here until they are verified, and are then added to sealed_quarters.
CREATE TABLE pending_seals (
    stream TEXT NOT NULL,
    number BIGINT NOT NULL,
    body   TEXT NOT NULL,
    PRIMARY KEY (stream, number)
);

-- The sums are unsigned and wrap, so they are added in Go and stored as their bits.
CREATE TABLE sealed_quarters (
    quarter_us BIGINT NOT NULL,
    stream     TEXT NOT NULL,
    from_seq   BIGINT NOT NULL,
    to_seq     BIGINT NOT NULL,
    records    BIGINT NOT NULL,
    units      BIGINT NOT NULL,
    bytes      BIGINT NOT NULL,
    hash       BIGINT NOT NULL,
    PRIMARY KEY (quarter_us, stream)
);
CREATE INDEX sealed_quarters_by_stream ON sealed_quarters (stream, to_seq);

-- Requests that a seal itself says have no record.
CREATE TABLE losses (
    stream   TEXT NOT NULL,
    seal     BIGINT NOT NULL,
    cause    TEXT NOT NULL,
    from_seq BIGINT NOT NULL,
    to_seq   BIGINT NOT NULL,
    requests BIGINT NOT NULL,
    from_us  BIGINT NOT NULL,
    to_us    BIGINT NOT NULL
);

CREATE TABLE waivers (
    stream       TEXT NOT NULL,
    time_us      BIGINT NOT NULL,
    actor        TEXT NOT NULL,
    reason       TEXT NOT NULL,
    through_seal BIGINT NOT NULL,
    through_seq  BIGINT NOT NULL
);

-- A quarter hour's generation is current while rolled_changes equals changes.
CREATE TABLE quarters (
    quarter_us     BIGINT PRIMARY KEY,
    changes        BIGINT NOT NULL,
    changed_us     BIGINT NOT NULL,
    rolled_changes BIGINT NOT NULL DEFAULT 0,
    generation     BIGINT NOT NULL DEFAULT 0
);
CREATE INDEX quarters_stale ON quarters (quarter_us) WHERE changes > rolled_changes;

CREATE TABLE generations (latest BIGINT NOT NULL);
INSERT INTO generations VALUES (0);

-- audited_parts is a digest of the day's raw parts when they were last held
-- against its rollups. A frozen day keeps its proof and has no raw records.
CREATE TABLE days (
    day_us        BIGINT PRIMARY KEY,
    audited_parts TEXT NOT NULL DEFAULT '',
    frozen_proof  TEXT NOT NULL DEFAULT ''
);
