-- Every kind of state, and every kind of sink.
CREATE STREAM s (t BIGINT, k STRING, n INT, ts AS timestamp(t), WATERMARK FOR ts AS ts) WITH (location = 'in.csv');
CREATE STREAM pipe (k STRING, n INT) WITH (location = '-');

INSERT INTO windows SELECT k, sum(n) FROM HOP(s, ts, INTERVAL '10' SECOND, INTERVAL '30' SECOND) GROUP BY window_end, k;
INSERT INTO windows SELECT k, floor(avg(n)) FROM SESSION(s, ts, INTERVAL '7' SECOND) GROUP BY window_end, k;
INSERT INTO windows SELECT k, sum(n) OVER w - lag(n) OVER w FROM s WINDOW w AS (PARTITION BY k ORDER BY ts);
INSERT INTO windows SELECT k, n FROM s LIMIT 25;
INSERT INTO windows SELECT k, sum(n) OVER (PARTITION BY window_start)
FROM (SELECT window_start, k, max(n) n FROM TUMBLE(s, ts, INTERVAL '25' SECOND) GROUP BY 1, 2);
INSERT INTO changing SELECT n % 2, count(*) FROM (SELECT k, count(DISTINCT n) n FROM s GROUP BY k ORDER BY n, k LIMIT 2) GROUP BY 1;
INSERT INTO totals SELECT a.k, count(*) FROM s a JOIN s b ON a.n = b.n GROUP BY a.k;
INSERT INTO piped SELECT * FROM pipe;
