CREATE STREAM s (k INT, p INT, n INT, pad STRING) WITH (location = '-', header = false);
CREATE TABLE o (k INT, n BIGINT, pad STRING, p INT) WITH (location = 'o/', format = 'csv');
INSERT INTO o SELECT k, sum(n), pad, p FROM s GROUP BY k, p, pad;
