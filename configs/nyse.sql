-- Each stock's yearly range, mean close and dividends, from daily prices, written as Parquet by year.
-- From the project's root: weir run configs/nyse.sql

CREATE TABLE prices (
  market STRING, symbol STRING, day DATE,
  open DOUBLE, high DOUBLE, low DOUBLE, close DOUBLE, volume BIGINT, adjusted DOUBLE
) WITH (location = 'configs/samples/nyse/prices/');

CREATE TABLE dividends (market STRING, symbol STRING, day DATE, dividend DOUBLE)
WITH (location = 'configs/samples/nyse/dividends/');

CREATE EXTERNAL TABLE yearly (symbol STRING, high DOUBLE, low DOUBLE, mean_close DOUBLE, paid DOUBLE)
PARTITIONED BY (year INT)
STORED AS PARQUET LOCATION 'out/nyse/yearly';

INSERT OVERWRITE TABLE yearly
SELECT p.symbol, max(p.high), min(p.low), avg(p.close), sum(d.dividend), year(p.day)
FROM prices p LEFT JOIN dividends d ON p.symbol = d.symbol AND p.day = d.day
GROUP BY p.symbol, year(p.day);

SELECT symbol, year, high, low, round(mean_close, 2) AS mean_close, round(paid, 2) AS paid
FROM yearly
ORDER BY symbol, year;
