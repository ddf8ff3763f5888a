-- Passengers per taxi vendor, each second, from a TCP feed.
--
--   weir replay configs/samples/taxi.csv --rate 20 &
--   weir run configs/taxi.sql

CREATE STREAM trips (
  id STRING, revision STRING,
  dropoff TIMESTAMP, dropoff_lat DOUBLE, dropoff_lon DOUBLE,
  licence STRING, medallion STRING, passengers INT,
  pickup TIMESTAMP, pickup_lat DOUBLE, pickup_lon DOUBLE,
  rate_code INT, stored_and_forwarded STRING, miles DOUBLE, seconds INT, vendor STRING
) WITH (location = 'tcp://127.0.0.1:7777');

SELECT window_start, vendor, sum(passengers) AS passengers
FROM TUMBLE(trips, _arrived, INTERVAL '1' SECOND)
GROUP BY window_start, vendor;
