-- Two alerts from the sensor feed: a temperature that jumps, and a device that goes quiet.
--
--   weir replay configs/samples/sensors.csv --speed 30 --time-column 1 &
--   weir run configs/alerts.sql

CREATE STREAM readings (
  type STRING, ts TIMESTAMP, device STRING, room INT, reading DOUBLE,
  WATERMARK FOR ts AS ts - INTERVAL '5' SECOND
) WITH (location = 'tcp://127.0.0.1:7777');

-- lag keeps each device's last reading for good, which `weir check` warns of: it grows with the devices, not the rows.
CREATE VIEW temperatures AS
SELECT ts, device, room, reading, lag(reading) OVER (PARTITION BY device ORDER BY ts) AS previous
FROM readings
WHERE type = 'temperature';

-- More than 7 degrees from the device's last reading.
SELECT 'jump' AS alert, ts, device, room, previous, reading
FROM temperatures
WHERE abs(reading - previous) > 7;

-- A session ends when its device has sent nothing for 40 seconds. With --drain, the end of the input ends them all.
SELECT 'quiet' AS alert, window_end AS ts, device, room, max(ts) AS last_seen
FROM SESSION(readings, ts, INTERVAL '40' SECOND)
GROUP BY window_start, window_end, device, room;
