-- +goose Up

-- What keeps a node from serving or recording requests, as JSON.
ALTER TABLE nodes ADD COLUMN trouble TEXT NOT NULL DEFAULT '{}';
