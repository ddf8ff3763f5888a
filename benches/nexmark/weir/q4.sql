-- The average winning price in each category.
SELECT category, avg(winning_price) AS average_price
FROM (
  SELECT a.id, a.category, max(b.price) AS winning_price
  FROM auction a JOIN bid b ON a.id = b.auction AND b.date_time BETWEEN a.date_time AND a.expires
  GROUP BY a.id, a.category
) winners
GROUP BY category;
