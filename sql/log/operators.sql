-- Who may administer undodb. It depends on the transaction's action, since the gate's connections never may.

CREATE OR REPLACE FUNCTION undodb._require_operator(deed text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF NOT undodb._caller_is_operator() THEN
    PERFORM undodb._fail('UD005', format('Only an operator may %s, and %I is not one. Ask an operator to do it.',
                                         deed, session_user));
  END IF;
  -- Catches what the wrapper cannot read: SQL text handed to a function that executes it.
  IF (undodb._latest_action()).via_gate THEN
    PERFORM undodb._fail('UD005', format('An agent''s connection may not %s. Ask an operator to do it.', deed));
  END IF;
END $$;

CREATE OR REPLACE FUNCTION undodb._require_installer(deed text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM undodb._require_operator(deed);
  IF NOT pg_has_role(session_user, undodb._installer(), 'MEMBER') THEN
    PERFORM undodb._fail('UD005', format('Only %s, who installed undodb, or a superuser may %s. Connect as one of them.',
                                         undodb._installer()::regrole, deed));
  END IF;
END $$;
