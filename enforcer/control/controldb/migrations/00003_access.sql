-- +goose Up

-- What an object is listed under: a rule's service, a service's own name, an
-- application's tenant and a credential's application. A deletion keeps it.
ALTER TABLE rules_objects ADD COLUMN parent TEXT NOT NULL DEFAULT '';
CREATE INDEX rules_objects_by_parent ON rules_objects (kind, parent, id);

ALTER TABLE rules_versions ADD COLUMN parent TEXT NOT NULL DEFAULT '';
ALTER TABLE rules_versions ADD COLUMN actor TEXT NOT NULL DEFAULT '';
ALTER TABLE rules_versions ADD COLUMN reason TEXT NOT NULL DEFAULT '';

-- The service that a rule or a service belonged to on each side of a change.
ALTER TABLE audit ADD COLUMN service_before TEXT NOT NULL DEFAULT '';
ALTER TABLE audit ADD COLUMN service_after TEXT NOT NULL DEFAULT '';
CREATE INDEX audit_by_service ON audit (service_after, seq) WHERE service_after <> '';

-- The scope of each enforced rule, so that a change finds its rivals among many.
CREATE TABLE rules_enforced (
    id          TEXT PRIMARY KEY,
    service     TEXT NOT NULL,
    api         TEXT NOT NULL,
    plan        TEXT NOT NULL,
    tenant      TEXT NOT NULL,
    application TEXT NOT NULL,
    credential  TEXT NOT NULL
);
CREATE INDEX rules_enforced_by_scope ON rules_enforced (service, api, plan, tenant, application, credential);

-- Keys that no credential may have again, by the half of their hash that nodes look up.
CREATE TABLE revoked_keys (key_id TEXT PRIMARY KEY);

-- A revoked token stays, so that its name in the audit trail never means another.
CREATE TABLE tokens (
    name       TEXT PRIMARY KEY,
    sha256     TEXT NOT NULL UNIQUE,
    role       TEXT NOT NULL,
    services   TEXT NOT NULL, -- a JSON list
    tenant     TEXT NOT NULL,
    created_us BIGINT NOT NULL,
    revoked_us BIGINT
);
