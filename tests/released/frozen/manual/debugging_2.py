import logging

logging.basicConfig(format="%(asctime)s %(process)d %(levelname)s %(message)s")
logging.getLogger("farcall").setLevel(logging.DEBUG)
