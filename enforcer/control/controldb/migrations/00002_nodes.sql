-- +goose Up

-- A random mark for each recent snapshot that was offered to nodes. A restored
-- store, or another one, uses the same numbers again but never the same marks.
CREATE TABLE rules_marks (
    snapshot BIGINT PRIMARY KEY,
    mark     TEXT NOT NULL
);

-- The last report of each node. The key is its stream, since names can repeat.
CREATE TABLE nodes (
    stream           TEXT PRIMARY KEY,
    name             TEXT NOT NULL,
    region           TEXT NOT NULL,
    services         TEXT NOT NULL, -- a JSON list, empty for all
    snapshot         BIGINT NOT NULL,
    rejected         BIGINT NOT NULL,
    problem          TEXT NOT NULL,
    spool_used_bytes BIGINT NOT NULL,
    spool_max_bytes  BIGINT NOT NULL,
    stopped          BOOLEAN NOT NULL,
    seen_us          BIGINT NOT NULL
);
