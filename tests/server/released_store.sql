BEGIN TRANSACTION;
CREATE TABLE rubricd_claims (
	"key" TEXT NOT NULL, 
	owner TEXT NOT NULL, 
	expires DOUBLE NOT NULL, 
	wanted BOOLEAN NOT NULL, 
	PRIMARY KEY ("key")
);
CREATE TABLE rubricd_namespaces (
	namespace TEXT NOT NULL, 
	generator TEXT NOT NULL, 
	PRIMARY KEY (namespace)
);
INSERT INTO "rubricd_namespaces" VALUES('default','{"protocol": "rever", "name": "scripted", "root": "scripted", "prompt": "780490bea9a61848"}');
CREATE TABLE rubricd_rubrics (
	"key" TEXT NOT NULL, 
	namespace TEXT NOT NULL, 
	rubric TEXT NOT NULL, 
	messages TEXT NOT NULL, 
	PRIMARY KEY ("key")
);
INSERT INTO "rubricd_rubrics" VALUES('f86e7e0853dcfcf746c835c7ea9ea260927d2e69d55a27889a2ff90bf6451ac0','default','{"key": "eb5f7aa9a678480bce0093780e77db2e", "items": [{"criterion": "The response must keep rule 1 of rubric c03b0f8ca6804cc186f991c946e8a21f.", "kind": "hard_rule"}, {"criterion": "The response must keep rule 2 of rubric c03b0f8ca6804cc186f991c946e8a21f.", "kind": "hard_rule"}, {"criterion": "The response shows quality 3 of rubric c03b0f8ca6804cc186f991c946e8a21f.", "kind": "principle"}]}','[{"role": "user", "content": "Write a haiku."}]');
INSERT INTO "rubricd_rubrics" VALUES('1b8ea59ec5d1baa4c042b369c13f35fe39ec68af4b2e9aae8c978e879b1f220c','default','{"key": "32b4fc869b5ef0294722605c87767c50", "items": [{"criterion": "The response must keep rule 1 of rubric 0703252ed73440ce85bb51a540b471e8.", "kind": "hard_rule"}, {"criterion": "The response must keep rule 2 of rubric 0703252ed73440ce85bb51a540b471e8.", "kind": "hard_rule"}, {"criterion": "The response shows quality 3 of rubric 0703252ed73440ce85bb51a540b471e8.", "kind": "principle"}]}','[{"role": "user", "content": "  \u00c9cris un ha\u00efku. \ud83d\ude00\r\n"}]');
INSERT INTO "rubricd_rubrics" VALUES('755cbd2d3da8d87ab6b3104a584109570dd7864aa9fa81eb3e141862eda799a4','default','{"key": "e9054aa40a6f0795ffbef551bb5413eb", "items": [{"criterion": "The response must keep rule 1 of rubric eb3292f9a1e54a86b3e829240daf8be0.", "kind": "hard_rule"}, {"criterion": "The response must keep rule 2 of rubric eb3292f9a1e54a86b3e829240daf8be0.", "kind": "hard_rule"}, {"criterion": "The response shows quality 3 of rubric eb3292f9a1e54a86b3e829240daf8be0.", "kind": "principle"}]}','[{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Write a haiku."}]');
INSERT INTO "rubricd_rubrics" VALUES('970712dc9d24b71b8ed638078fc6a7ba7e69dc7e6ec8362506fd6202b2f64e59','default','{"key": "e782d490e0bf003abe1a22c57e65ff33", "items": [{"criterion": "The response must keep rule 1 of rubric cee7607418a54302bfacfc86a44c1b52.", "kind": "hard_rule"}, {"criterion": "The response must keep rule 2 of rubric cee7607418a54302bfacfc86a44c1b52.", "kind": "hard_rule"}, {"criterion": "The response shows quality 3 of rubric cee7607418a54302bfacfc86a44c1b52.", "kind": "principle"}]}','[{"role": "user", "content": "Write a haiku."}, {"role": "assistant", "content": "About what?"}, {"role": "user", "content": "Rain."}]');
INSERT INTO "rubricd_rubrics" VALUES('0ed91e7f53254eb0ac6f5d8459c72c2f86f0c527e906d8bef95585504b272e29','default','{"key": "19e338c6f18be1886b0ce56d423c4242", "items": [{"criterion": "The response must keep rule 1 of rubric 42461c390b114c2e8cf5a2403cad5513.", "kind": "hard_rule"}, {"criterion": "The response must keep rule 2 of rubric 42461c390b114c2e8cf5a2403cad5513.", "kind": "hard_rule"}, {"criterion": "The response shows quality 3 of rubric 42461c390b114c2e8cf5a2403cad5513.", "kind": "principle"}]}','[{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Write a limerick."}]');
CREATE TABLE rubricd_schema (
	version INTEGER NOT NULL, 
	PRIMARY KEY (version)
);
INSERT INTO "rubricd_schema" VALUES(1);
CREATE INDEX rubricd_rubrics_by_namespace ON rubricd_rubrics (namespace, "key");
COMMIT;
