CREATE STREAM s (k INT, n INT, id INT) WITH (location = '-', header = false);

SELECT a.id AS earlier, b.id AS later FROM s a JOIN s b ON a.k <=> b.k WHERE a.n = b.n AND a.id < b.id;
