"""What the commands do. Each returns its result and prints nothing."""

import logging

logger = logging.getLogger(__name__)  # For what a user should know before the result is there.
