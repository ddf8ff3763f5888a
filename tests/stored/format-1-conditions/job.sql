SET TIME ZONE 'Europe/Berlin';
CREATE STREAM s (ts TIMESTAMP, n INT, WATERMARK FOR ts AS ts) WITH (location = '-');

SELECT a.n AS later, b.n AS earlier FROM s a JOIN s b ON b.ts BETWEEN a.ts - INTERVAL '1' DAY AND a.ts AND a.n > b.n;
