-- Every operator in each of its modes, and the state of every aggregate function.
CREATE STREAM s (t BIGINT, k STRING, n INT, x DOUBLE, ts AS timestamp(t), WATERMARK FOR ts AS ts - INTERVAL '6' SECOND)
WITH (location = 'in.csv');
CREATE VIEW counts AS SELECT k, count(*) c, sum(n) total FROM s GROUP BY k;
CREATE VIEW tumbled AS SELECT * FROM TUMBLE(s, ts, INTERVAL '40' SECOND);
CREATE VIEW names AS SELECT * FROM VALUES ('ash', 1), ('yew', 2), ('fig', 3) v(k, size);

INSERT INTO results SELECT 'exact', concat_ws(' ', k, count(*), count(n), sum(n), sum(x), avg(x), min(n), max(n), min(x), max(x),
  min(string(n)), max(ts), bit_and(n), bit_or(n), bit_xor(n), bool_and(n > 1), bool_or(n > 8), count_if(n > 3),
  sum(CAST(x AS DECIMAL(9, 2))), avg(CAST(x AS DECIMAL(9, 2))), first(n), last(n), first(n, true), last(n, true),
  max_by(n, t), min_by(n, t), approx_count_distinct(n), sum(n) FILTER (WHERE x > 2)) FROM s GROUP BY k;
INSERT INTO results SELECT 'moments', concat_ws(' ', k, round(stddev(x), 6), round(stddev_pop(x), 6), round(var_samp(x), 6),
  round(var_pop(x), 6), round(covar_pop(x, n), 6), round(covar_samp(x, n), 6), round(corr(x, n), 6), round(regr_slope(x, n), 6),
  round(regr_intercept(x, n), 6), round(regr_r2(x, n), 6), round(regr_avgx(x, n), 6), round(regr_avgy(x, n), 6),
  round(regr_sxy(x, n), 6), regr_count(x, n)) FROM s GROUP BY k;
INSERT INTO results SELECT 'lists', concat_ws(' ', k, string(collect_list(n)), string(collect_set(n)), listagg(string(n), '+'),
  median(x), percentile(x, 0.25), approx_percentile(n, 0.5), round(skewness(x), 6), round(kurtosis(x), 6), mode(t % 2 + t % 1))
FROM s GROUP BY k;
INSERT INTO results SELECT 'distinct', concat_ws(' ', k, count(DISTINCT n), sum(DISTINCT n), count(DISTINCT x), count(*)) FROM s GROUP BY k;
INSERT INTO results SELECT 'no keys', concat_ws(' ', count(*), max(n)) FROM s;
INSERT INTO results SELECT 'rollup', concat_ws(' ', k, n % 2, count(*)) FROM s GROUP BY ROLLUP (k, n % 2);
INSERT INTO results SELECT 'early windows', concat_ws(' ', window_end, k, sum(n)) FROM tumbled GROUP BY window_end, k EMIT CHANGES;
INSERT INTO results SELECT 'of an aggregate', concat_ws(' ', c % 2, sum(total), min(total), max(k), count(DISTINCT c), median(total))
FROM counts GROUP BY c % 2;
INSERT INTO results SELECT 'top rows', concat_ws(' ', t, n) FROM (SELECT * FROM s ORDER BY n DESC, t LIMIT 4);
INSERT INTO results SELECT 'top groups', concat_ws(' ', k, total) FROM (SELECT * FROM counts ORDER BY total DESC, k LIMIT 2 OFFSET 1);
INSERT INTO results SELECT 'latest', concat_ws(' ', k, t) FROM s QUALIFY row_number() OVER (PARTITION BY k ORDER BY t DESC) = 1;
INSERT INTO results SELECT 'ranks', concat_ws(' ', k, t, r) FROM (SELECT *, rank() OVER (PARTITION BY k ORDER BY n DESC) r FROM s) WHERE r <= 2;
INSERT INTO results SELECT 'shares', concat_ws(' ', k, total, sum(total) OVER (), dense_rank() OVER (ORDER BY c)) FROM counts;
INSERT INTO results SELECT 'lead', concat_ws(' ', t, lead(t) OVER (PARTITION BY k ORDER BY n, t)) FROM s;
INSERT INTO results SELECT 'full join', concat_ws(' ', a.t, b.t) FROM s a FULL JOIN s b ON a.t = b.t + 3 * b.n AND a.k = b.k;
INSERT INTO results SELECT 'join of results', concat_ws(' ', a.k, b.k) FROM counts a JOIN counts b ON a.c % 3 = b.c % 3;
INSERT INTO results SELECT 'anti join', string(t) FROM s a WHERE NOT EXISTS (SELECT 1 FROM s b WHERE b.t = a.t + 3 * a.n);
INSERT INTO results SELECT 'not in', string(t) FROM s WHERE n NOT IN (SELECT c FROM counts);
INSERT INTO results SELECT 'subquery', string(t) FROM s WHERE n > (SELECT avg(n) FROM s);
INSERT INTO results SELECT 'result with a table', concat_ws(' ', k, c, size) FROM counts LEFT JOIN names USING (k);
INSERT INTO results SELECT 'union', concat(k, c) FROM counts UNION ALL SELECT 'union', k FROM names;

INSERT INTO rows SELECT 'tumble', concat_ws(' ', window_end, k, sum(n), avg(x), count(DISTINCT n), median(x)) FROM tumbled GROUP BY window_end, k;
INSERT INTO rows SELECT 'hop', concat_ws(' ', window_end, k, sum(n), max(x), string(collect_set(n)))
FROM HOP(s, ts, INTERVAL '20' SECOND, INTERVAL '60' SECOND) GROUP BY window_end, k;
INSERT INTO rows SELECT 'sessions', concat_ws(' ', window_start, window_end, k, count(*), max(string(n)))
FROM SESSION(s, ts, INTERVAL '10' SECOND) GROUP BY window_start, window_end, k;
INSERT INTO rows SELECT DISTINCT 'distinct rows', concat(k, n) FROM s;
INSERT INTO rows SELECT 'first', concat_ws(' ', k, n, t) FROM s QUALIFY row_number() OVER (PARTITION BY k, n ORDER BY ts) = 1;
INSERT INTO rows SELECT 'top of a window', concat_ws(' ', window_end, t) FROM tumbled
QUALIFY row_number() OVER (PARTITION BY window_end ORDER BY n DESC, t) <= 2;
INSERT INTO rows SELECT 'running', concat_ws(' ', t, sum(n) OVER w, row_number() OVER w, lag(n, 2) OVER w, first(n) OVER w)
FROM s WINDOW w AS (PARTITION BY k ORDER BY ts);
INSERT INTO rows SELECT 'frame of rows', concat_ws(' ', t, max(n) OVER (PARTITION BY k ORDER BY ts ROWS 3 PRECEDING)) FROM s;
INSERT INTO rows SELECT 'frame of time', concat_ws(' ', t, sum(n) OVER (PARTITION BY k ORDER BY ts RANGE INTERVAL '30' SECOND PRECEDING)) FROM s;
INSERT INTO rows SELECT 'within a window', concat_ws(' ', t, sum(n) OVER (PARTITION BY window_end)) FROM tumbled;
INSERT INTO rows SELECT 'join', concat_ws(' ', a.t, b.t) FROM s a JOIN s b ON a.n = b.n AND a.k = b.k;
INSERT INTO rows SELECT 'interval join', concat_ws(' ', a.t, b.t)
FROM s a LEFT JOIN s b ON a.k = b.k AND b.ts BETWEEN a.ts + INTERVAL '1' SECOND AND a.ts + INTERVAL '9' SECOND;
INSERT INTO rows SELECT 'semi join', string(t) FROM s a WHERE t IN (SELECT t - 3 * n FROM s);
INSERT INTO rows SELECT 'in order', string(t) FROM (SELECT * FROM s ORDER BY ts LIMIT 50);
INSERT INTO rows SELECT 'limit', string(t) FROM s LIMIT 45 OFFSET 2;

INSERT INTO parted SELECT sum(n), k FROM tumbled GROUP BY window_end, k;
INSERT INTO object_rows SELECT k, sum(n) FROM tumbled GROUP BY window_end, k;
INSERT INTO object_totals SELECT k, total FROM counts;
