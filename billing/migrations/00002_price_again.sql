-- +goose Up

-- Periods closed so far were priced a part at a time, which could overcharge. No
-- count of changes is negative, so the next close prices each of them again.
UPDATE billing_pins SET settled = -1;
