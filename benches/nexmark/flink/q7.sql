-- The highest bids of every ten seconds.
SELECT b.auction, b.price, b.bidder, b.date_time, b.extra
FROM bid b
JOIN (
  SELECT window_end, max(price) AS price
  FROM TUMBLE(TABLE bid, DESCRIPTOR(date_time), INTERVAL '10' SECOND)
  GROUP BY window_start, window_end
) highest
  ON b.price = highest.price
  AND b.date_time >= highest.window_end - INTERVAL '10' SECOND AND b.date_time < highest.window_end;
