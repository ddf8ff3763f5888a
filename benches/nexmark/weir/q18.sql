-- Deduplication: each bidder's last bid on each auction.
SELECT auction, bidder, price, channel, url, date_time, extra
FROM (
  SELECT auction, bidder, price, channel, url, date_time, extra,
    row_number() OVER (PARTITION BY bidder, auction ORDER BY date_time DESC, price DESC, extra, url) AS place
  FROM bid
) ranked
WHERE place <= 1;
