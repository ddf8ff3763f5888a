-- Top-N: the ten highest bids on each auction, with their places.
SELECT *
FROM (
  SELECT auction, bidder, price, channel, url, date_time, extra,
    row_number() OVER (PARTITION BY auction ORDER BY price DESC, date_time, bidder, extra, url) AS place
  FROM bid
) ranked
WHERE place <= 10;
