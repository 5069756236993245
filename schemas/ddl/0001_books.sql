-- Every statement may run twice, and from several processes at once.

-- The key never changes for a record, so a redelivery folds into the first
-- copy. The fingerprint (the low half of the hash) is part of it so that two
-- contents under one identity both stay, and can be named.
CREATE TABLE IF NOT EXISTS records {{onCluster}} (
    quarter        DateTime('UTC') CODEC(ZSTD(1)),
    stream         LowCardinality(String) CODEC(ZSTD(1)),
    seq            UInt64 CODEC(Delta, ZSTD(1)),
    fingerprint    UInt32 CODEC(NONE),
    time_us        Int64 CODEC(Delta, ZSTD(1)),
    duration_us    UInt64 CODEC(T64, LZ4),
    tenant         String CODEC(ZSTD(1)),
    application    String CODEC(ZSTD(1)),
    credential     String CODEC(ZSTD(1)),
    plan           LowCardinality(String),
    tier           LowCardinality(String),
    service        LowCardinality(String),
    api            LowCardinality(String) CODEC(ZSTD(1)),
    verdict        LowCardinality(String) CODEC(ZSTD(1)),
    scope          LowCardinality(String) CODEC(ZSTD(1)),
    policy         LowCardinality(String) CODEC(ZSTD(1)),
    shadow         Array(String),
    degraded       Bool,
    units          UInt64 CODEC(T64, LZ4),
    meter_names    Array(String), -- in byte order
    meter_values   Array(UInt64),
    status         UInt16 CODEC(ZSTD(1)),
    bytes          UInt64 CODEC(T64, LZ4),
    retry_after_ms UInt64 CODEC(T64, LZ4),
    unbilled       Bool,
    node           LowCardinality(String),
    region         LowCardinality(String),
    snapshot       UInt64 CODEC(T64, LZ4),
    request_id     String CODEC(ZSTD(1)),
    -- The engine keeps the copy with the highest version. Counting down from
    -- 2100 makes that the first to arrive.
    earliness_ms   UInt64 CODEC(ZSTD(1)),
    received_ms    Int64 ALIAS 4102444800000 - earliness_ms,
    billable       Bool ALIAS verdict = 'allow' AND status < 500 AND NOT unbilled,
    -- Record.Hash, from the stored columns.
    hash           UInt64 ALIAS xxh3(concat(
        reinterpretAsFixedString(time_us), reinterpretAsFixedString(seq), reinterpretAsFixedString(duration_us),
        reinterpretAsFixedString(units), reinterpretAsFixedString(bytes), reinterpretAsFixedString(retry_after_ms),
        reinterpretAsFixedString(snapshot),
        reinterpretAsFixedString(toUInt64(status + toUInt8(degraded) * 65536 + toUInt8(unbilled) * 131072 + length(shadow) * 16777216)),
        concatWithSeparator(char(255), verdict, stream, tenant, application, credential, plan, tier, service, api,
            scope, policy, node, region, request_id, ''),
        arrayStringConcat(arrayMap(id -> concat(id, char(255)), shadow)),
        arrayStringConcat(arrayMap((name, n) -> concat(name, char(255), reinterpretAsFixedString(n)), meter_names, meter_values)))),
    INDEX by_seq seq TYPE minmax GRANULARITY 1
) ENGINE = {{engine "ReplacingMergeTree" "earliness_ms"}}
PARTITION BY toYYYYMMDD(quarter)
PRIMARY KEY (quarter, tenant)
ORDER BY (quarter, tenant, stream, seq, fingerprint)
-- A wide part has about 80 files to create and sync. By default a full batch would be one.
{{settings}}, min_bytes_for_wide_part = 67108864;

-- A later content that arrived under an identity already taken.
CREATE TABLE IF NOT EXISTS conflicts {{onCluster}} (
    stream       String,
    seq          UInt64,
    fingerprint  UInt32,
    quarter      DateTime('UTC'),
    kept_quarter DateTime('UTC')
) ENGINE = {{engine "ReplacingMergeTree"}}
ORDER BY (stream, seq, fingerprint)
{{settings}};

-- Each request once. Everything that counts records reads this view.
CREATE VIEW IF NOT EXISTS counted_records {{onCluster}} AS
SELECT *, received_ms, billable, hash FROM records FINAL
WHERE (stream, seq, fingerprint) NOT IN (SELECT stream, seq, fingerprint FROM conflicts)
SETTINGS do_not_merge_across_partitions_select_final = 1;

-- A generation is written once and never changed. The control store says
-- which one is current for each quarter hour.
CREATE TABLE IF NOT EXISTS rollups {{onCluster}} (
    quarter      DateTime('UTC'),
    generation   UInt64,
    tenant       String,
    application  String,
    credential   String,
    plan         LowCardinality(String),
    tier         LowCardinality(String),
    service      LowCardinality(String),
    api          LowCardinality(String),
    verdict      LowCardinality(String),
    scope        LowCardinality(String),
    policy       LowCardinality(String),
    status       UInt16,
    billable     Bool,
    requests     UInt64 CODEC(T64, LZ4),
    units        UInt64 CODEC(T64, LZ4),
    bytes        UInt64 CODEC(T64, LZ4),
    hash         UInt64 CODEC(NONE),
    meter_names  Array(String),
    meter_values Array(UInt64)
) ENGINE = {{engine "MergeTree"}}
PARTITION BY toYYYYMM(quarter)
ORDER BY (toDate(quarter), tenant, quarter, generation)
{{settings}};

-- One row for each part of a counter report, written after its counts.
CREATE TABLE IF NOT EXISTS counter_reports {{onCluster}} (
    stream  String,
    report  UInt64,
    part    UInt32,
    parts   UInt32,
    from_us Int64,
    to_us   Int64
) ENGINE = {{engine "ReplacingMergeTree"}}
ORDER BY (stream, report, part)
{{settings}};

CREATE TABLE IF NOT EXISTS counts {{onCluster}} (
    quarter        DateTime('UTC'),
    stream         LowCardinality(String),
    report         UInt64,
    part           UInt32,
    position       UInt32,
    scope          LowCardinality(String),
    policy         LowCardinality(String),
    tenant         String,
    application    String,
    credential     String,
    plan           LowCardinality(String),
    service        LowCardinality(String),
    api            LowCardinality(String),
    meter          LowCardinality(String),
    rate           UInt64,
    per_us         Int64,
    burst          UInt64,
    ceiling        UInt64,
    period_from_us Int64,
    period_to_us   Int64,
    admitted       UInt64,
    refused        UInt64
) ENGINE = {{engine "ReplacingMergeTree"}}
PARTITION BY toYYYYMM(quarter)
ORDER BY (quarter, stream, report, part, position)
{{settings}};

-- The id is a digest of topic and value, so a redelivery is the same letter.
CREATE TABLE IF NOT EXISTS dead_letters {{onCluster}} (
    id          String,
    topic       LowCardinality(String),
    partition   Int32,
    offset      Int64,
    value       String CODEC(ZSTD(1)),
    cause       String,
    quarantined Nullable(DateTime('UTC')), -- the frozen quarter hour that a late record belongs to
    redriven    Bool,
    updated_us  Int64
) ENGINE = {{engine "ReplacingMergeTree" "updated_us"}}
ORDER BY id
{{settings}};
