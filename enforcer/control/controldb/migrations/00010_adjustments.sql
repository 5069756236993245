-- +goose Up

-- How far the books move each ceiling on money or on included units.
CREATE TABLE adjustments (
    id_hi      BIGINT NOT NULL,
    id_lo      BIGINT NOT NULL,
    period     BIGINT NOT NULL,
    shard      INTEGER NOT NULL,
    version    BIGINT NOT NULL, -- of the write that last set the row
    expires_us BIGINT NOT NULL,
    body       TEXT NOT NULL,   -- the rest of an allocator.Adjustment, in JSON
    PRIMARY KEY (id_lo, id_hi, period)
);
CREATE INDEX adjustments_by_version ON adjustments (version);
CREATE INDEX adjustments_by_shard ON adjustments (shard);
CREATE INDEX adjustments_by_expiry ON adjustments (expires_us);

-- The version of the last write. Writers take turns on this row, so versions commit in order.
CREATE TABLE adjustments_head (version BIGINT NOT NULL);
INSERT INTO adjustments_head (version) VALUES (0);
