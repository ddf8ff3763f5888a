-- Smart-home sensors in Hive's DDL: writes each room's averages per minute, and prints each sensor type's peak.
-- From the project's root: weir run configs/smart_home.sql

CREATE EXTERNAL TABLE readings (type STRING, taken STRING, device STRING, room INT, reading DOUBLE)
ROW FORMAT DELIMITED FIELDS TERMINATED BY ','
STORED AS TEXTFILE LOCATION 'configs/samples/smart_home';

CREATE EXTERNAL TABLE minutely (minute STRING, type STRING, room INT, mean DOUBLE)
ROW FORMAT DELIMITED FIELDS TERMINATED BY '\t'
STORED AS TEXTFILE LOCATION 'out/smart_home/minutely';

INSERT OVERWRITE TABLE minutely
SELECT substr(taken, 1, 16), type, room, avg(reading)
FROM readings
GROUP BY substr(taken, 1, 16), type, room;

CREATE VIEW by_type AS
SELECT type, avg(reading) AS mean, max(reading) AS peak FROM readings GROUP BY type;

SELECT t.type, round(t.mean, 2) AS mean, t.peak, min(r.taken) AS first_reached
FROM by_type t JOIN readings r ON r.type = t.type AND r.reading = t.peak
GROUP BY t.type, t.mean, t.peak
ORDER BY t.type;
