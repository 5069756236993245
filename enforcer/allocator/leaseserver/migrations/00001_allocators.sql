-- +goose Up

-- The processes that may own shards. One is alive while its beat keeps changing,
-- so no two clocks are ever compared.
CREATE TABLE allocators (
    id           TEXT PRIMARY KEY,
    name         TEXT NOT NULL,
    region       TEXT NOT NULL,
    url          TEXT NOT NULL,
    stand_in     BOOLEAN NOT NULL,
    token_sha256 TEXT NOT NULL, -- of the token with which its own gateway calls the others
    beat         BIGINT NOT NULL,
    alive        BOOLEAN NOT NULL
);

-- Shards 16 to 31 are global, and have the region ''.
CREATE TABLE allocator_shards (
    region   TEXT NOT NULL,
    shard    INTEGER NOT NULL,
    owner    TEXT NOT NULL DEFAULT '',
    fence    BIGINT NOT NULL DEFAULT 0,
    saves    BIGINT NOT NULL DEFAULT 0, -- under this fence, so that one that timed out cannot land after the next
    keys     BIGINT NOT NULL DEFAULT 0,
    leases   BIGINT NOT NULL DEFAULT 0,
    asks     BIGINT NOT NULL DEFAULT 0,
    top      TEXT NOT NULL DEFAULT '',
    top_asks BIGINT NOT NULL DEFAULT 0,
    PRIMARY KEY (region, shard)
);

-- What has been debited of each ceiling, and the levels of slow rates.
CREATE TABLE allocator_escrow (
    region     TEXT NOT NULL,
    shard      INTEGER NOT NULL,
    id_hi      BIGINT NOT NULL,
    id_lo      BIGINT NOT NULL,
    period     BIGINT NOT NULL,
    amount     BIGINT NOT NULL,
    at_us      BIGINT NOT NULL,
    expires_us BIGINT NOT NULL,
    PRIMARY KEY (region, shard, id_hi, id_lo, period)
);
