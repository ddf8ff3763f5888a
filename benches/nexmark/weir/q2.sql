-- Selection: the bids on a few auctions.
SELECT auction, price FROM bid WHERE mod(auction, 123) = 0;
