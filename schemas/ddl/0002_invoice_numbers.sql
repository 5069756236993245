-- The last numbers of invoices and credit notes, kept outside the control store so
-- that a store which has gone back in time is noticed. A row is written before the
-- transaction that takes the numbers commits, and another, with issued set, after it.
CREATE TABLE IF NOT EXISTS invoice_numbers {{onCluster}} (
    time     DateTime64(6, 'UTC'),
    invoices Int64,
    credits  Int64,
    issued   Bool
) ENGINE = {{engine "MergeTree"}}
ORDER BY time
{{settings}};
