-- The average winning price of each seller's last ten auctions.
WITH winners AS (
  SELECT a.id, a.seller, a.expires, max(b.price) AS winning_price
  FROM auction a JOIN bid b ON a.id = b.auction AND b.date_time BETWEEN a.date_time AND a.expires
  GROUP BY a.id, a.seller, a.expires
)
SELECT seller, avg(winning_price) AS average_price
FROM (SELECT *, row_number() OVER (PARTITION BY seller ORDER BY expires DESC, id DESC) AS place FROM winners) ranked
WHERE place <= 10
GROUP BY seller;
