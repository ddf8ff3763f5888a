-- Processing-time windows: how many bids each bidder made in every ten seconds by the clock.
SELECT bidder, count(*) AS bids, window_start, window_end
FROM TUMBLE(bid, _arrived, INTERVAL '10' SECOND)
GROUP BY bidder, window_start, window_end;
