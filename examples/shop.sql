-- The schema of the examples and the docs.

CREATE TABLE products (id int PRIMARY KEY, name text NOT NULL, price numeric(8, 2) NOT NULL);
CREATE TABLE orders (id int PRIMARY KEY, placed_on date NOT NULL);
CREATE TABLE order_lines (
  order_id int REFERENCES orders ON DELETE CASCADE,
  product_id int REFERENCES products,
  quantity int NOT NULL,
  PRIMARY KEY (order_id, product_id)
);

-- Left out of the install, as a busy log would be.
CREATE TABLE page_views (path text NOT NULL);

INSERT INTO products VALUES (7, 'Cup', 8.50), (8, 'Kettle', 39.00);
INSERT INTO orders VALUES (1, '2025-03-01'), (2, '2025-06-15');
INSERT INTO order_lines VALUES (1, 7, 4), (1, 8, 1), (2, 7, 2);
INSERT INTO page_views VALUES ('/'), ('/products/7');
