CREATE STREAM s (host STRING) WITH (location = '-', header = false);

SELECT replace(host, '-', '_') AS name, substring_index(host, '.', -1) AS domain, count(*) AS n FROM s GROUP BY 1, 2
EMIT CHANGES;
