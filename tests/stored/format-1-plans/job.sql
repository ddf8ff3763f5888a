CREATE STREAM s (k STRING) WITH (location = '-');

SELECT t.k, s.k AS seen FROM VALUES ('a'), ('b') t(k) LEFT JOIN s ON t.k = s.k;
SELECT * FROM (SELECT k, count(*) n FROM s GROUP BY k) WHERE k NOT IN (SELECT k FROM VALUES ('a'), (nullif('x', 'y')) t(k));
