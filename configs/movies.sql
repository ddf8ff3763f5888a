-- Ranks films within their first genre and year, and upserts each group's best and worst into SQLite.
-- From the project's root: weir run configs/movies.sql

CREATE TABLE movies WITH (location = 'configs/samples/movies.csv');

CREATE TABLE genre_years (
  genre STRING, year INT, films BIGINT, mean_score DOUBLE, best STRING, worst STRING,
  PRIMARY KEY (genre, year)
) WITH (location = 'sqlite://out/movies.db', table = 'genre_years');

CREATE VIEW films AS
SELECT id, title, split_part(genres, '|', 1) AS genre, year, score FROM movies WHERE year >= 2020;

CREATE VIEW placed AS
SELECT *,
       rank() OVER (PARTITION BY genre, year ORDER BY score DESC, id) AS from_top,
       rank() OVER (PARTITION BY genre, year ORDER BY score, id) AS from_bottom
FROM films;

INSERT INTO genre_years
SELECT genre, year, count(*), round(avg(score), 1),
       max(title) FILTER (WHERE from_top = 1), max(title) FILTER (WHERE from_bottom = 1)
FROM placed
GROUP BY genre, year;

SELECT * FROM genre_years WHERE year = 2024 ORDER BY genre;
