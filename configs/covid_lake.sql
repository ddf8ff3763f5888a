-- A data lake in Trino's DDL: raw JSON Lines, cleaned Parquet, and a report of active cases per hospital bed.
-- From the project's root: weir run configs/covid_lake.sql

-- The first layer: the files as they arrive.
CREATE SCHEMA raw;

CREATE TABLE raw.cases (
  district VARCHAR, state VARCHAR, country VARCHAR, reported VARCHAR, confirmed INTEGER, active INTEGER
) WITH (format = 'JSON', external_location = 'configs/samples/covid/cases/');

CREATE TABLE raw.hospitals (hospital VARCHAR, state VARCHAR, beds INTEGER, icu_beds INTEGER)
WITH (format = 'JSON', external_location = 'configs/samples/covid/hospitals/');

-- The second: typed, with the rows that name no state left out.
CREATE SCHEMA clean WITH (location = 'out/covid_lake/clean/');

DROP TABLE IF EXISTS clean.cases;
CREATE TABLE clean.cases WITH (format = 'PARQUET') AS
SELECT country, state, district, CAST(CAST(reported AS TIMESTAMP) AS DATE) AS day, confirmed, active
FROM raw.cases
WHERE state <> '';

DROP TABLE IF EXISTS clean.capacity;
CREATE TABLE clean.capacity WITH (format = 'PARQUET') AS
SELECT state, sum(beds) AS beds, sum(icu_beds) AS icu_beds FROM raw.hospitals GROUP BY state;

-- The third: what a dashboard reads.
CREATE SCHEMA report WITH (location = 'out/covid_lake/report/');

DROP TABLE IF EXISTS report.pressure;
CREATE TABLE report.pressure WITH (format = 'PARQUET') AS
SELECT c.country, c.state, sum(c.confirmed) AS confirmed, sum(c.active) AS active, h.beds, h.icu_beds
FROM clean.cases c JOIN clean.capacity h ON c.state = h.state
WHERE c.day = (SELECT max(day) FROM clean.cases)
GROUP BY c.country, c.state, h.beds, h.icu_beds;

SELECT country, state, confirmed, active, beds, round(active / beds, 2) AS active_per_bed
FROM report.pressure
ORDER BY active_per_bed DESC, state;
