-- +goose Up

-- A claim is a range of one file's requests, recorded as one stream.
CREATE TABLE import_claims (
    number        BIGINT PRIMARY KEY, -- from 1, without gaps: taking the next one is the compare-and-swap
    version       BIGINT NOT NULL,    -- of how lines become prints and records
    stream        TEXT NOT NULL UNIQUE,
    parent        TEXT NOT NULL,      -- the stream of the range before, or '' at the start of a file
    head          BIGINT NOT NULL,    -- the stem of the range's first line
    digest        TEXT NOT NULL,      -- the running hash of the file's lines to the end of the range
    first_request BIGINT NOT NULL,    -- from 0
    requests      BIGINT NOT NULL,
    open_ended    BOOLEAN NOT NULL,   -- the last line had no line ending
    last_bytes    BIGINT NOT NULL,    -- the size on the last line, as it was read then
    from_us       BIGINT NOT NULL,
    to_us         BIGINT NOT NULL,
    file_name     TEXT NOT NULL,
    snapshot      BIGINT NOT NULL,
    node          TEXT NOT NULL,
    region        TEXT NOT NULL,
    done          BOOLEAN NOT NULL
);

-- The fingerprint of each claimed line, 8 bytes little-endian, in file order.
CREATE TABLE import_prints (
    digest  TEXT NOT NULL,
    chunk   BIGINT NOT NULL,
    from_us BIGINT NOT NULL,
    to_us   BIGINT NOT NULL,
    prints  BYTEA NOT NULL,
    PRIMARY KEY (digest, chunk)
);
