-- Deduplication: each bidder's last bid on each auction.
-- Ties are left open: Flink uses its faster deduplication operator only when the order is the time alone.
SELECT auction, bidder, price, channel, url, date_time, extra
FROM (
  SELECT auction, bidder, price, channel, url, date_time, extra,
    row_number() OVER (PARTITION BY bidder, auction ORDER BY date_time DESC) AS place
  FROM bid
) ranked
WHERE place <= 1;
