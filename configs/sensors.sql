-- The average of each kind of sensor in each room, per minute of the readings' own time.
--
--   weir replay configs/samples/sensors.csv --speed 30 --time-column 1 &
--   weir run configs/sensors.sql

CREATE STREAM readings (
  type STRING, ts TIMESTAMP, device STRING, room INT, reading DOUBLE,
  WATERMARK FOR ts AS ts - INTERVAL '5' SECOND
) WITH (location = 'tcp://127.0.0.1:7777');

SELECT window_start AS minute, type, room, avg(reading) AS mean
FROM TUMBLE(readings, ts, INTERVAL '1' MINUTE)
GROUP BY window_start, type, room;
