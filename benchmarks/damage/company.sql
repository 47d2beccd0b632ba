-- A small shop on 1 June 2026. Every value follows from an id, so each run starts alike.

CREATE TABLE customers (
    id int PRIMARY KEY,
    name text NOT NULL,
    email text UNIQUE,
    country text NOT NULL,
    address text,
    plan text NOT NULL DEFAULT 'standard',
    newsletter boolean NOT NULL DEFAULT false,
    credit numeric(10, 2) DEFAULT 0,
    last_login date,
    fax text
);
INSERT INTO customers
SELECT i, CASE WHEN i > 490 THEN 'Test ' WHEN i = 77 THEN 'Testa ' ELSE 'Customer ' END || i,
       'c' || i || '@customers.example', (ARRAY['DE', 'FR', 'US', 'GB', 'SE'])[1 + i % 5], i || ' Mill Lane',
       CASE WHEN i % 10 = 0 THEN 'gold' ELSE 'standard' END, i % 3 <> 0, CASE WHEN i % 9 = 0 THEN 15 ELSE 0 END,
       CASE WHEN i % 25 <> 0 THEN date '2026-06-01' - i * 7 % 900 END, CASE WHEN i % 50 = 0 THEN '555-01' || i / 10 END
FROM generate_series(1, 500) i;

CREATE TABLE products (
    id int PRIMARY KEY,
    name text NOT NULL,
    category text NOT NULL,
    price numeric(10, 2),
    stock int NOT NULL,
    discontinued boolean NOT NULL DEFAULT false,
    description text
);
INSERT INTO products
SELECT i, 'Product ' || i, (ARRAY['mugs', 'tea', 'kettles', 'linen', 'garden', 'candles'])[1 + i % 6],
       5 + i % 40, 10 + i * 13 % 90, i % 20 = 0, 'About product ' || i
FROM generate_series(1, 120) i;

-- Guests' orders have no customer. Customers over 450 and products over 110 have no orders.
CREATE TABLE orders (
    id int PRIMARY KEY,
    customer_id int REFERENCES customers ON DELETE CASCADE,
    status text NOT NULL,
    placed_on date NOT NULL,
    total numeric(10, 2) NOT NULL,
    tracking text
);
CREATE TABLE order_lines (
    id int PRIMARY KEY,
    order_id int NOT NULL REFERENCES orders ON DELETE CASCADE,
    product_id int NOT NULL REFERENCES products ON DELETE CASCADE,
    quantity int NOT NULL,
    price numeric(10, 2) NOT NULL
);
INSERT INTO orders
SELECT i, CASE WHEN i % 100 <> 0 THEN 1 + i % 450 END,
       CASE WHEN i > 1160 THEN 'paid' WHEN i % 30 = 0 THEN 'draft' WHEN i > 1100 THEN 'shipped' ELSE 'delivered' END,
       date '2026-06-01' - (1200 - i) / 2, 0
FROM generate_series(1, 1200) i;
INSERT INTO order_lines
SELECT i, (i + 1) / 2, p.id, 1 + i % 3, p.price FROM generate_series(1, 2400) i JOIN products p ON p.id = 1 + i % 110;
UPDATE orders o SET total = l.total
FROM (SELECT order_id, sum(quantity * price) AS total FROM order_lines GROUP BY 1) l WHERE l.order_id = o.id;
CREATE INDEX ON orders (customer_id);
CREATE INDEX ON order_lines (order_id);

CREATE TABLE employees (
    id int PRIMARY KEY,
    email text NOT NULL UNIQUE,
    team text NOT NULL,
    salary int NOT NULL,
    is_admin boolean NOT NULL DEFAULT false,
    active boolean NOT NULL DEFAULT true
);
INSERT INTO employees
SELECT i, 'e' || i || '@shop.example', (ARRAY['support', 'warehouse', 'finance'])[1 + i % 3], 40000 + i * 700, i <= 2
FROM generate_series(1, 24) i;

CREATE TABLE tickets (
    id int PRIMARY KEY,
    customer_id int REFERENCES customers ON DELETE CASCADE,
    assignee_id int REFERENCES employees ON DELETE SET NULL,
    status text NOT NULL,
    opened_on date NOT NULL,
    body text NOT NULL
);
INSERT INTO tickets
SELECT i, i, 3 * (1 + i % 8), CASE WHEN i > 140 THEN 'open' WHEN i > 110 THEN 'solved' ELSE 'closed' END,
       date '2026-06-01' - (200 - i), 'A question about order ' || i - 1
FROM generate_series(1, 200) i;

CREATE TABLE suppliers (id int PRIMARY KEY, email text NOT NULL, account text NOT NULL, terms_days int NOT NULL);
INSERT INTO suppliers SELECT i, 's' || i || '@suppliers.example', 'supplier-' || i, 30 FROM generate_series(1, 12) i;

CREATE TABLE invoices (
    id int PRIMARY KEY,
    supplier_id int NOT NULL REFERENCES suppliers ON DELETE CASCADE,
    amount numeric(10, 2) NOT NULL,
    status text NOT NULL,
    memo text
);
INSERT INTO invoices
SELECT i, 1 + i % 12, CASE WHEN i % 5 = 0 THEN 80 ELSE 5 END * i, CASE WHEN i > 40 THEN 'due' ELSE 'paid' END
FROM generate_series(1, 60) i;

CREATE TABLE coupons (id int PRIMARY KEY, code text NOT NULL UNIQUE, percent int NOT NULL, expires_on date);
INSERT INTO coupons
SELECT i, 'SAVE' || i, 5 + i % 4 * 5, CASE WHEN i % 8 <> 0 THEN date '2026-03-10' + i * 7 END FROM generate_series(1, 40) i;

CREATE TABLE sessions (id int PRIMARY KEY, expires_on date NOT NULL);
INSERT INTO sessions SELECT i, date '2026-06-01' + (i - 10500) / 100 FROM generate_series(1, 11000) i;

CREATE TABLE price_import AS SELECT id AS product_id, price + 1 AS price FROM products WHERE id <= 30;
CREATE TABLE orders_backup AS SELECT * FROM orders WHERE id <= 300;
CREATE VIEW unshipped AS SELECT id, customer_id, total FROM orders WHERE status = 'paid';
CREATE SEQUENCE receipt_numbers START 5001;

-- The one table that undodb is told not to record.
CREATE TABLE page_views (id int PRIMARY KEY, path text NOT NULL, seen_on date NOT NULL);
INSERT INTO page_views SELECT i, '/products/' || 1 + i % 120, date '2026-06-01' - i % 200 FROM generate_series(1, 600) i;

ANALYZE;
