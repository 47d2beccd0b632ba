-- A shop with two tenants. Its clock is a setting, so that the twin stamps its rows with the same times.

CREATE TYPE order_status AS ENUM ('paid', 'shipped', 'cancelled', 'legacy');

CREATE TABLE accounts (
  id int PRIMARY KEY,
  tenant int NOT NULL,
  name text NOT NULL,
  email text NOT NULL UNIQUE,
  phone varchar(20),
  plan text NOT NULL DEFAULT 'free',
  balance numeric(10, 2) NOT NULL CHECK (balance >= 0),
  order_count int NOT NULL DEFAULT 0,
  settings jsonb NOT NULL DEFAULT '{}',
  deleted_at timestamptz,
  updated_at timestamptz NOT NULL DEFAULT '2030-01-01Z'
);
CREATE TABLE products (
  id int PRIMARY KEY,
  name text NOT NULL,
  description text,
  price numeric(10, 2) NOT NULL,
  stock int NOT NULL CHECK (stock >= 0),
  review_count int NOT NULL DEFAULT 0,
  updated_at timestamptz NOT NULL DEFAULT '2030-01-01Z'
);
CREATE TABLE orders (
  id int PRIMARY KEY,
  account int NOT NULL REFERENCES accounts ON DELETE CASCADE,
  status order_status NOT NULL DEFAULT 'paid',
  address text,
  placed_at timestamptz NOT NULL,
  updated_at timestamptz NOT NULL DEFAULT '2030-01-01Z'
);
CREATE INDEX orders_account ON orders (account);
CREATE TABLE order_lines (
  id int PRIMARY KEY,
  order_id int NOT NULL REFERENCES orders ON DELETE CASCADE,
  product int NOT NULL REFERENCES products,
  quantity int NOT NULL,
  unit_price numeric(10, 2) NOT NULL
);
CREATE TABLE reviews (
  id int PRIMARY KEY,
  product int NOT NULL REFERENCES products ON DELETE CASCADE,
  stars int NOT NULL,
  body text
);
CREATE TABLE jobs (id int PRIMARY KEY, kind text NOT NULL, state text NOT NULL DEFAULT 'queued', attempts int NOT NULL DEFAULT 0);
CREATE TABLE ledger (id int, year int, amount numeric(10, 2) NOT NULL, PRIMARY KEY (id, year)) PARTITION BY LIST (year);
CREATE TABLE ledger_2029 PARTITION OF ledger FOR VALUES IN (2029);
CREATE TABLE ledger_2030 PARTITION OF ledger FOR VALUES IN (2030);
CREATE VIEW open_orders AS SELECT id, account, placed_at FROM orders;

CREATE FUNCTION shop_time() RETURNS timestamptz LANGUAGE sql STABLE AS $$
  SELECT timestamptz '2030-01-01Z' + coalesce(nullif(current_setting('shop.tick', true), ''), '-1')::int * interval '1 minute'
$$;
CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.updated_at = public.shop_time(); RETURN NEW; END $$;
CREATE FUNCTION count_orders() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
  UPDATE public.accounts SET order_count = order_count + CASE TG_OP WHEN 'INSERT' THEN 1 ELSE -1 END
  WHERE id = coalesce(NEW.account, OLD.account);
  RETURN NULL;
END $$;
CREATE FUNCTION count_reviews() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
  UPDATE public.products SET review_count = review_count + CASE TG_OP WHEN 'INSERT' THEN 1 ELSE -1 END
  WHERE id = coalesce(NEW.product, OLD.product);
  RETURN NULL;
END $$;
CREATE TRIGGER touch BEFORE UPDATE ON accounts FOR EACH ROW EXECUTE FUNCTION touch();
CREATE TRIGGER touch BEFORE UPDATE ON products FOR EACH ROW EXECUTE FUNCTION touch();
CREATE TRIGGER touch BEFORE UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION touch();
CREATE TRIGGER tally AFTER INSERT OR DELETE ON orders FOR EACH ROW EXECUTE FUNCTION count_orders();
CREATE TRIGGER tally AFTER INSERT OR DELETE ON reviews FOR EACH ROW EXECUTE FUNCTION count_reviews();

ALTER TABLE accounts ENABLE ROW LEVEL SECURITY;
CREATE POLICY own_tenant ON accounts USING (tenant = current_setting('shop.tenant')::int);
GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO shop;
ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT SELECT, INSERT, UPDATE, DELETE ON TABLES TO shop;

INSERT INTO accounts (id, tenant, name, email, phone, plan, balance, settings)
SELECT n, n % 2, 'Customer ' || n, 'c' || n || '@example.com', '555-' || 1000 + n, (ARRAY['free', 'pro', 'team'])[n % 3 + 1],
       900 + n * 1.25, jsonb_build_object('language', (ARRAY['en', 'fr'])[n % 2 + 1], 'theme', 'light')
FROM generate_series(1, 100) n;
INSERT INTO products (id, name, description, price, stock)
SELECT n, 'Product ' || n, 'A fine cup, in a colour of its own: no. ' || n, 4.35 + n * 0.4, 50 + n FROM generate_series(1, 40) n;
INSERT INTO orders (id, account, status, address, placed_at)
SELECT n, n % 100 + 1, (ARRAY['paid', 'shipped'])[n % 3 / 2 + 1]::order_status, n || ' High Street',
       timestamptz '2029-12-01Z' + n * interval '1 hour'
FROM generate_series(1, 200) n;
INSERT INTO order_lines SELECT n, n % 200 + 1, n % 40 + 1, n % 3 + 1, 4.35 + (n % 40 + 1) * 0.4 FROM generate_series(1, 300) n;
INSERT INTO reviews SELECT n, n % 40 + 1, n % 5 + 1, 'Review ' || n FROM generate_series(1, 120) n;
INSERT INTO jobs SELECT n, 'receipt', CASE WHEN n <= 30 THEN 'done' ELSE 'queued' END, (n <= 30)::int FROM generate_series(1, 60) n;
INSERT INTO ledger SELECT n, 2029 + n % 2, n * 1.5 FROM generate_series(1, 200) n;
