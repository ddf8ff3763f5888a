-- Pass through: the cost of reading and writing a bid.
SELECT auction, bidder, price, date_time, extra FROM bid;
