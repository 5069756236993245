-- +goose Up

-- A session's secret is in its cookie, and only its hash is here.
CREATE TABLE signin_sessions (
    sha256     TEXT PRIMARY KEY,
    token      TEXT NOT NULL, -- the name of the token that it stands on
    tenant     TEXT NOT NULL, -- the one tenant that it is kept to, or ''
    binding    TEXT NOT NULL, -- ties it to the value of the admin token that is not stored
    expires_us BIGINT NOT NULL
);
CREATE INDEX signin_sessions_by_expiry ON signin_sessions (expires_us);

-- The public half of a key that signs one token's links. The private half never leaves its process.
CREATE TABLE signin_keys (
    id         TEXT PRIMARY KEY,
    token      TEXT NOT NULL,
    public_key TEXT NOT NULL,
    expires_us BIGINT NOT NULL
);
