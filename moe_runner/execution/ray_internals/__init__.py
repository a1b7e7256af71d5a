"""The only package that uses Ray's private names. A Ray upgrade is reviewed here."""
