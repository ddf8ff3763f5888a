-- Hot items: the auctions with the most bids in the last ten seconds, every two seconds.
WITH counts AS (
  SELECT window_start, window_end, auction, count(*) AS bids
  FROM HOP(bid, date_time, INTERVAL '2' SECOND, INTERVAL '10' SECOND)
  GROUP BY window_start, window_end, auction
)
SELECT c.auction, c.bids
FROM counts c
JOIN (SELECT window_start, window_end, max(bids) AS bids FROM counts GROUP BY window_start, window_end) most
  ON c.window_start = most.window_start AND c.window_end = most.window_end AND c.bids >= most.bids;
