-- +goose Up

-- The version of the accounts under which a pin's period was last seen to owe no
-- correction. Version 1 could overcharge, so the next close prices such a period again.
-- The default also marks a close by a process that has not been upgraded yet.
ALTER TABLE billing_pins ADD COLUMN checked_version INTEGER NOT NULL DEFAULT 1;
