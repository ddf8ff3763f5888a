-- Log to files: each bid with the day and minute that would partition it. Nothing is written here.
SELECT auction, bidder, price, date_time, extra,
  date_format(date_time, 'yyyy-MM-dd') AS bid_day, date_format(date_time, 'HH:mm') AS bid_minute
FROM bid;
