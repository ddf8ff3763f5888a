-- Auction statistics: each auction's daily bids and prices.
SELECT auction, date_format(date_time, 'yyyy-MM-dd') AS bid_day,
  count(*) AS bids,
  count(*) FILTER (WHERE price < 10000) AS low_bids,
  count(*) FILTER (WHERE price >= 10000 AND price < 1000000) AS middle_bids,
  count(*) FILTER (WHERE price >= 1000000) AS high_bids,
  min(price) AS min_price, max(price) AS max_price, avg(price) AS average_price, sum(price) AS total_price
FROM bid
GROUP BY auction, date_format(date_time, 'yyyy-MM-dd');
