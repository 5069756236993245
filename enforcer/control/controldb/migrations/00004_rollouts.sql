-- +goose Up

-- The rule changes of one write, on their way through the waves.
CREATE TABLE rollouts (
    id            BIGINT PRIMARY KEY, -- the snapshot that the write made
    plan          TEXT NOT NULL,
    service       TEXT NOT NULL,      -- that all its rules belong to, or ''
    actor         TEXT NOT NULL,
    started_us    BIGINT NOT NULL,
    state         TEXT NOT NULL,
    cause         TEXT NOT NULL,
    unjudged      BOOLEAN NOT NULL,   -- a person has told it to disregard refusals
    judged_us     BIGINT NOT NULL,
    waves         INTEGER NOT NULL,
    wave          INTEGER NOT NULL,   -- with wave_snapshot, its latest step
    wave_snapshot BIGINT NOT NULL,
    wave_us       BIGINT NOT NULL,
    due_us        BIGINT NOT NULL,
    revision      BIGINT NOT NULL     -- counts its updates
);
CREATE INDEX rollouts_by_state ON rollouts (state, id);
CREATE INDEX rollouts_by_service ON rollouts (service, id);

-- Each rollout setting that has been used, by its digest. A rollout keeps the one that it began with.
CREATE TABLE rollout_plans (
    plan TEXT PRIMARY KEY,
    body TEXT NOT NULL
);
CREATE TABLE rollout_regions (
    plan   TEXT NOT NULL,
    region TEXT NOT NULL,
    wave   INTEGER NOT NULL,
    PRIMARY KEY (plan, region)
);

-- From each snapshot on, how many waves had a rollout. It falls when nodes reject one.
CREATE TABLE rollout_steps (
    rollout  BIGINT NOT NULL,
    snapshot BIGINT NOT NULL,
    wave     INTEGER NOT NULL,
    PRIMARY KEY (rollout, snapshot)
);

CREATE TABLE rollout_rules (
    rollout       BIGINT NOT NULL,
    id            TEXT NOT NULL,
    version       BIGINT NOT NULL,
    base          BIGINT NOT NULL, -- the last version that reached every region, or 0
    superseded_at BIGINT,          -- the snapshot of an edit that came in mid-rollout; later steps leave this version be
    PRIMARY KEY (rollout, id)
);

-- The last snapshot at which a rollout changed some region's version of a rule, or 0 if none ever did.
ALTER TABLE rules_objects ADD COLUMN moved BIGINT NOT NULL DEFAULT 0;
CREATE INDEX rules_objects_by_move ON rules_objects (moved) WHERE moved > 0;

-- The snapshot from which a version that some region still had could no longer be compiled.
ALTER TABLE rules_versions ADD COLUMN outlived_at BIGINT;

ALTER TABLE nodes ADD COLUMN rejected_rules TEXT NOT NULL DEFAULT ''; -- a JSON list, or ''
