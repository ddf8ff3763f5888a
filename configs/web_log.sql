-- Requests per minute and status, from a web server's access log in the combined log format. Tails the file.
--
--   weir run configs/web_log.sql --drain
--   weir run configs/web_log.sql --set log=/var/log/nginx/access.log

SET hivevar:log = configs/samples/access.log;

-- A line is: client - user [time] "request" status bytes "referrer" "agent"
CREATE STREAM requests (
  value STRING,
  ts AS to_timestamp(regexp_extract(value, r'\[([^\]]+)\] "'), 'dd/MMM/yyyy:HH:mm:ss Z'),
  status AS int(regexp_extract(value, r'\] "(?:[^"\\]|\\.)*" (\d{3}) ')),
  -- A server may stamp a request when it starts and log it when it ends, so lines can be out of order.
  WATERMARK FOR ts AS ts - INTERVAL '30' SECOND
) WITH (location = '${log}', format = 'text');

SELECT window_start AS minute, status, count(*) AS requests
FROM TUMBLE(requests, ts, INTERVAL '1' MINUTE)
GROUP BY window_start, status;
