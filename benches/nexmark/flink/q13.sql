-- Side input: each bid with a label from a small table.
SELECT b.auction, b.bidder, b.price, b.date_time, s.label
FROM bid b JOIN side_input FOR SYSTEM_TIME AS OF b.arrived AS s ON mod(b.auction, 10000) = s.id;
