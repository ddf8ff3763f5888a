-- Writes the warmest rainy days and the PageRank of a graph of stations, and prints three kinds of day by k-means.
-- From the project's root: weir run configs/weather.sql

CREATE TABLE days (station STRING, day DATE, celsius DOUBLE, rain DOUBLE)
WITH (location = 'configs/samples/weather/days.csv');

-- Station `source` checks its instruments against station `target`.
CREATE TABLE links (source BIGINT, target BIGINT) WITH (location = 'configs/samples/weather/links.csv');

COPY (
  SELECT station, day, celsius, rain FROM days WHERE rain > 0 ORDER BY celsius DESC, day, station LIMIT 10
) TO 'out/weather/warm_and_wet.csv';

COPY (
  SELECT vertex AS station, round(rank, 3) AS trust FROM PAGERANK(links, source, target) ORDER BY trust DESC, station
) TO 'out/weather/trusted_stations.csv';

SELECT round(celsius, 1) AS celsius, round(rain, 1) AS rain, size AS days
FROM KMEANS(days, 3, celsius, rain)
ORDER BY celsius;
