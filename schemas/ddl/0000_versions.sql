-- One row for each migration that has run to its end.
CREATE TABLE IF NOT EXISTS schema_versions {{onCluster}} (
    version UInt32
) ENGINE = {{engine "ReplacingMergeTree"}}
ORDER BY version
{{settings}};
