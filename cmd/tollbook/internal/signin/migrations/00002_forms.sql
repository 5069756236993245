-- +goose Up

-- A form that a session has sent, so that sending it again does nothing twice.
CREATE TABLE signin_forms (
    sha256     TEXT PRIMARY KEY,
    answer     TEXT NOT NULL, -- encrypted with the session's secret; '' while the form is being carried out
    expires_us BIGINT NOT NULL
);
CREATE INDEX signin_forms_by_expiry ON signin_forms (expires_us);
