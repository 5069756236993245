-- The configuration's tables as release 72656e3 left them. filed_history_test.go says what was done.
DELETE FROM rules_head;
INSERT INTO rules_head (id, snapshot, audit_seq) VALUES
  (1, 8, 15);
INSERT INTO rules_objects (kind, id, version, snapshot, time_us, body, parent, moved) VALUES
  ('plan', 'default', 2, 2, 1798618602559863, NULL, '', 0),
  ('settings', 'settings', 3, 8, 1798618604466119, '{"shadow_for":"1s","trusted_proxies":["10.0.0.0/8"],"anonymous":{"plan":"free"},"enforce_off":true}', '', 0),
  ('plan', 'free', 1, 2, 1798618602559863, '{}', '', 0),
  ('plan', 'team', 1, 2, 1798618602559863, '{"tier":"paid"}', '', 0),
  ('tenant', 'contoso', 2, 4, 1798618604316120, '{"plan":[{"plan":"team"}],"name":"Contoso","external_id":"cus_1"}', '', 0),
  ('tenant', 'leaver', 1, 2, 1798618602559863, '{"plan":[{"plan":"free"}]}', '', 0),
  ('rule', 'cap', 2, 7, 1798618604427139, '{"scope":{},"limit":{"rate":5,"per":"1s"},"mode":"ENFORCE"}', '', 0),
  ('service', 'mail', 1, 3, 1798618604280714, '{}', 'mail', 0),
  ('service', 'spare', 1, 3, 1798618604280714, '{}', 'spare', 0),
  ('tenant', 'signup', 1, 5, 1798618604355916, '{"plan":[{"plan":"team"}]}', '', 0),
  ('application', 'signup/web', 1, 6, 1798618604393986, '{}', 'signup', 0),
  ('credential', 'signup/web/key', 1, 6, 1798618604393986, '{"key_sha256":"cc0f28be0d6fc0cf6cb275ce5d91f2766bcfc08c18838083cd74f4d59784d155"}', 'signup/web', 0);
INSERT INTO rules_versions (kind, id, version, snapshot, time_us, body, parent, actor, reason, outlived_at) VALUES
  ('plan', 'default', 1, 1, 0, '{"tier":"free"}', '', '', '', NULL),
  ('settings', 'settings', 1, 1, 0, '{"anonymous":{"plan":"default"}}', '', '', '', NULL),
  ('plan', 'default', 2, 2, 1798618602559863, NULL, '', 'serve', '--config', NULL),
  ('settings', 'settings', 2, 2, 1798618602559863, '{"shadow_for":"1s","trusted_proxies":["10.0.0.0/8"],"anonymous":{"plan":"free"}}', '', 'serve', '--config', NULL),
  ('plan', 'free', 1, 2, 1798618602559863, '{}', '', 'serve', '--config', NULL),
  ('plan', 'team', 1, 2, 1798618602559863, '{"tier":"paid"}', '', 'serve', '--config', NULL),
  ('tenant', 'contoso', 1, 2, 1798618602559863, '{"plan":[{"plan":"free"}],"name":"Contoso"}', '', 'serve', '--config', NULL),
  ('tenant', 'leaver', 1, 2, 1798618602559863, '{"plan":[{"plan":"free"}]}', '', 'serve', '--config', NULL),
  ('rule', 'cap', 1, 2, 1798618602559863, '{"scope":{},"limit":{"rate":5,"per":"1s"},"mode":"SHADOW"}', '', 'serve', '--config', NULL),
  ('service', 'mail', 1, 3, 1798618604280714, '{}', 'mail', 'admin', '', NULL),
  ('service', 'spare', 1, 3, 1798618604280714, '{}', 'spare', 'admin', '', NULL),
  ('tenant', 'contoso', 2, 4, 1798618604316120, '{"plan":[{"plan":"team"}],"name":"Contoso","external_id":"cus_1"}', '', 'admin', '', NULL),
  ('tenant', 'signup', 1, 5, 1798618604355916, '{"plan":[{"plan":"team"}]}', '', 'admin', '', NULL),
  ('application', 'signup/web', 1, 6, 1798618604393986, '{}', 'signup', 'admin', '', NULL),
  ('credential', 'signup/web/key', 1, 6, 1798618604393986, '{"key_sha256":"cc0f28be0d6fc0cf6cb275ce5d91f2766bcfc08c18838083cd74f4d59784d155"}', 'signup/web', 'admin', '', NULL),
  ('rule', 'cap', 2, 7, 1798618604427139, '{"scope":{},"limit":{"rate":5,"per":"1s"},"mode":"ENFORCE"}', '', 'admin', '', NULL),
  ('settings', 'settings', 3, 8, 1798618604466119, '{"shadow_for":"1s","trusted_proxies":["10.0.0.0/8"],"anonymous":{"plan":"free"},"enforce_off":true}', '', 'admin', 'drill', NULL);
INSERT INTO rules_enforced (id, service, api, plan, tenant, application, credential) VALUES
  ('cap', '', '', '', '', '', '');
INSERT INTO rules_followed (kind, id, digest) VALUES
  ('tenant', 'contoso', '6f9ca9011ae04e1fb7128e6be65b564c812d12e7ddf7f38e53077bb0dc2d58ed'),
  ('tenant', 'leaver', '79d2fb475e5860a483e2bd9c791a6928b53c02f73d4a9a577459ea9e5a27ad41'),
  ('rule', 'cap', 'bf7746e58174d7070a6f4936bddfe8310a7bd7a58e74cfdae5cdff520cbf8ae8'),
  ('plan', 'free', '44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a'),
  ('plan', 'team', 'cd890a800ac4b538d75a7f6d06181f55b5bd4b03408b866beb08cb3c047797b8'),
  ('settings', 'settings', 'a2e2ad45b2fafc224d1c1ceeed84fed14e4d2a7ae725744d8187df4660a9bdc7');
INSERT INTO rules_filed_in_shadow (id) VALUES
  ('cap');
INSERT INTO audit (seq, time_us, actor, action, kind, id, body_before, body_after, reason, snapshot, service_before, service_after) VALUES
  (1, 1798618602559863, 'serve', 'create', 'plan', 'free', NULL, '{}', '--config', 2, '', ''),
  (2, 1798618602559863, 'serve', 'create', 'plan', 'team', NULL, '{"tier":"paid"}', '--config', 2, '', ''),
  (3, 1798618602559863, 'serve', 'update', 'settings', 'settings', '{"anonymous":{"plan":"default"}}', '{"shadow_for":"1s","trusted_proxies":["10.0.0.0/8"],"anonymous":{"plan":"free"}}', '--config', 2, '', ''),
  (4, 1798618602559863, 'serve', 'create', 'tenant', 'contoso', NULL, '{"plan":[{"plan":"free"}],"name":"Contoso"}', '--config', 2, '', ''),
  (5, 1798618602559863, 'serve', 'create', 'tenant', 'leaver', NULL, '{"plan":[{"plan":"free"}]}', '--config', 2, '', ''),
  (6, 1798618602559863, 'serve', 'create', 'rule', 'cap', NULL, '{"scope":{},"limit":{"rate":5,"per":"1s"},"mode":"SHADOW"}', '--config', 2, '', ''),
  (7, 1798618602559863, 'serve', 'delete', 'plan', 'default', '{"tier":"free"}', NULL, '--config', 2, '', ''),
  (8, 1798618604280714, 'admin', 'create', 'service', 'mail', NULL, '{}', '', 3, 'mail', 'mail'),
  (9, 1798618604280714, 'admin', 'create', 'service', 'spare', NULL, '{}', '', 3, 'spare', 'spare'),
  (10, 1798618604316120, 'admin', 'update', 'tenant', 'contoso', '{"plan":[{"plan":"free"}],"name":"Contoso"}', '{"plan":[{"plan":"team"}],"name":"Contoso","external_id":"cus_1"}', '', 4, '', ''),
  (11, 1798618604355916, 'admin', 'create', 'tenant', 'signup', NULL, '{"plan":[{"plan":"team"}]}', '', 5, '', ''),
  (12, 1798618604393986, 'admin', 'create', 'application', 'signup/web', NULL, '{}', '', 6, '', ''),
  (13, 1798618604393986, 'admin', 'create', 'credential', 'signup/web/key', NULL, '{"key_sha256":"cc0f28be0d6fc0cf6cb275ce5d91f2766bcfc08c18838083cd74f4d59784d155"}', '', 6, '', ''),
  (14, 1798618604427139, 'admin', 'promote', 'rule', 'cap', '{"scope":{},"limit":{"rate":5,"per":"1s"},"mode":"SHADOW"}', '{"scope":{},"limit":{"rate":5,"per":"1s"},"mode":"ENFORCE"}', '', 7, '', ''),
  (15, 1798618604466119, 'admin', 'enforce-off', 'settings', 'settings', '{"shadow_for":"1s","trusted_proxies":["10.0.0.0/8"],"anonymous":{"plan":"free"}}', '{"shadow_for":"1s","trusted_proxies":["10.0.0.0/8"],"anonymous":{"plan":"free"},"enforce_off":true}', 'drill', 8, '', '');
