-- +goose Up

-- When the node's oldest small debt that it had not reported began, or 0.
ALTER TABLE allocator_rights ADD COLUMN shelved_us BIGINT NOT NULL DEFAULT 0;
